"""Why a tensor is stored between two kernels. Each completes "it is stored because"."""

from enum import StrEnum


class Reason(StrEnum):
    MATERIALIZED = "it is marked `materialize`"
    FUSION_OFF = "fusion is off"
    PREPARED = "it is computed once, in the prepare stage"
    PACKING = "it is packed by a kernel of its own, in the order that a later one wants"
    FASTER_TO_READ = "its readers are faster with it in memory"
    CONCATENATED = "it is a concatenation, whose parts are written in place"
    UPDATED = "it is a state's next value, which is written in place"
    REUSED = "its reader uses each element in many results"
    MULTIPLIED = "its reader multiplies 8-bit codes, which it copies as they are"
    OTHER_ROWS = "its reader reduces other rows, or needs results from many work-groups"
    OTHER_SIZE = "its reader has another number of elements"
    OTHER_POSITIONS = "it is read at other positions than those where it is computed"
    OTHER_ORDER = "it is computed in an order that its reader can't follow"
    SEVERAL_RESULTS = "its reader needs several of a kernel's results, which are computed in different places"
    CYCLE = "its reader also waits for another kernel that needs this one"
    READER_TAKEN = "its reader is already part of another kernel"
    INDICES_CHECKED = "every index must be checked, and its readers may skip some"
    COMPARED = "it is compared, and two evaluations could differ in the last bit"
    TOO_LONG = "the kernel would be too long"
    TOO_MANY_ARGUMENTS = "the kernel would have too many arguments"
    COSTLY = "recomputing it at every read would cost more than storing it"
