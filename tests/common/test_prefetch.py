import threading
from itertools import count

import pytest

from longtail.common.prefetch import prefetch_map


def test_results_come_in_order_although_a_later_item_finishes_first():
    second_is_done = threading.Event()

    def square(number):
        if number == 0:
            assert second_is_done.wait(30)
        second_is_done.set()
        return number**2

    assert list(prefetch_map(square, range(9), threads=2)) == [number**2 for number in range(9)]


def test_only_a_bounded_number_of_items_is_taken():
    numbers = count()
    assert next(prefetch_map(str, numbers, threads=2, ahead=5)) == "0"
    assert next(numbers) == 6


def test_an_error_is_raised_after_the_results_before_it():
    results = prefetch_map(lambda number: 6 // number, [3, 2, 0, 1], threads=4)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
