import types

import pytest

import jaxrl
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import arrange_multihost_devices


def test_mesh_crosses_slices_only_on_data_axis_and_keeps_replicas_on_one_host():
    devices = [
        types.SimpleNamespace(
            platform="tpu", id=index, process_index=index % 4, slice_index=index % 2
        )
        for index in range(16)
    ]
    grid = arrange_multihost_devices(devices, MeshConfig(tensor=2))
    assert grid.shape == (2, 4, 2)
    assert [{device.slice_index for device in plane.flat} for plane in grid] == [{0}, {1}]
    assert all(first.process_index == second.process_index for first, second in grid.reshape(-1, 2))
    for (data, fsdp, tensor), message in [
        ((1, 16, 1), "multiple of the 2"),
        ((2, 1, 8), "host"),
        ((2, 2, 2), "all 16"),
    ]:
        with pytest.raises(jaxrl.UsageError, match=message):
            arrange_multihost_devices(devices, MeshConfig(data=data, fsdp=fsdp, tensor=tensor))
