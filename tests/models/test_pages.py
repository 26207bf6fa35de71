"""Who holds the cache's pages, and which prefixes they keep."""

import numpy as np

from dynfuse.models.pages import PAGE, SPARE, Pages, prefixes_of

FIRST, SECOND = (prefixes_of(np.arange(3 * PAGE) + start) for start in (0, 1))


def read(pages, count, prefixes):
    table, found = pages.reserve(count, prefixes)
    for page, prefix in zip(table[found:], prefixes[found:], strict=False):
        pages.share(page, prefix)
    return table, found


def test_a_prefix_stands_for_all_the_tokens_before_it_and_the_last_page_has_none():
    prompt = np.zeros(2 * PAGE + 1, np.int64)
    assert [len(prefixes_of(prompt[:end])) for end in (1, PAGE, PAGE + 1, 2 * PAGE + 1)] == [0, 0, 1, 2]
    other = prompt.copy()
    other[0] = 1
    assert len({*prefixes_of(prompt), *prefixes_of(other)}) == 4


def test_shared_pages_are_free_only_when_their_last_holder_has_gone():
    pages = Pages(5)
    (one, _), (other, found) = read(pages, 3, FIRST), read(pages, 3, FIRST)
    assert found == 2 and one[:2] == other[:2] and {*one, *other} == set(range(5)) - {SPARE}
    pages.release(one)
    assert pages.reserve(2, []) is None
    pages.release(other)
    assert sorted(pages.reserve(4, [])[0]) == [1, 2, 3, 4]


def test_a_sequence_that_must_wait_takes_nothing():
    pages = Pages(5)
    pages.release(read(pages, 3, FIRST)[0])
    assert pages.reserve(5, FIRST) is None
    assert pages.reserve(4, FIRST)[1] == 2


def test_pages_with_no_prefix_go_first_and_then_the_end_of_the_oldest_prompt():
    pages = Pages(6)
    for prefixes in (FIRST, SECOND):
        pages.release(read(pages, 3, prefixes)[0])
    pages.release(pages.reserve(2, [])[0])
    assert [pages.reserve(2, each)[1] for each in (SECOND, FIRST)] == [2, 1]
