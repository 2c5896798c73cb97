import pytest
import torch

from hvexport.quantize.threads import parallel_map
from hvexport.sources.threads import torch_threads


def test_each_call_has_one_core_and_the_results_keep_their_order():
    with torch_threads(2):
        found = parallel_map(lambda number: (number, torch.get_num_threads()), range(20))
        assert found == [(number, 1) for number in range(20)]
        assert torch.get_num_threads() == 2


def test_a_failure_reaches_the_caller_who_gets_its_threads_back():
    with torch_threads(2):
        with pytest.raises(ZeroDivisionError):
            parallel_map(lambda number: 1 / number, [1, 0, 2])
        assert torch.get_num_threads() == 2
