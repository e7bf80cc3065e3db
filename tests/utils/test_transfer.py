"""Only a copy to CUDA is left to finish by itself."""

from unittest.mock import Mock

import pytest
import torch

from tcpl_plugin.utils.transfer import send


@pytest.mark.parametrize(("name", "waits"), [("cuda", False), ("mps", True), ("cpu", True)])
def test_which_copies_wait(name, waits):
    send(tensor := Mock(), torch.device(name))
    tensor.to.assert_called_once_with(torch.device(name), non_blocking=not waits)
