"""Groups, a target and a configuration become launches of OpenCL C.

Each family has a folder, with its templates and the tilings that suit them. A template touches tensors
only through hooks, which `emit` writes from the group's expressions. That is how one template takes any
prologue and epilogue.
"""
