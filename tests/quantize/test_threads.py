import pytest
import torch

from hvexport.quantize.threads import side_by_side
from hvexport.sources.threads import torch_threads


def test_each_call_has_one_core_and_the_results_keep_their_order():
    with torch_threads(2):
        found = side_by_side(lambda number: (number, torch.get_num_threads()), range(20))
        assert found == [(number, 1) for number in range(20)]
        assert torch.get_num_threads() == 2


def test_a_failure_reaches_the_caller_who_gets_its_threads_back():
    with torch_threads(2):
        with pytest.raises(ZeroDivisionError):
            side_by_side(lambda number: 1 / number, [1, 0, 2])
        assert torch.get_num_threads() == 2
