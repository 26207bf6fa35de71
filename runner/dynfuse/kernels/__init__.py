"""Groups, a target and a configuration become launches of OpenCL C.

A family (map, row, window, contraction, attention) owns a template under `templates/`, and the
tilings that suit it. A template touches tensors only through hooks, which `emit` writes from the
group's expressions. That is how one template takes any prologue and epilogue.
"""
