"""dask-cloudprovider's `EC2Instance` still uses no more of its cluster than we provide."""

import inspect
import re

from dask_cloudprovider.aws.ec2 import EC2Instance

from prefect_hetero._compat.cloudprovider import InstanceOwner


def test_the_owner_has_every_attribute_that_starting_an_instance_uses():
    used = set(re.findall(r"self\.cluster\.(\w+)", inspect.getsource(EC2Instance.create_vm)))
    assert "_log" in used
    assert used <= set(dir(InstanceOwner(session=None, name="run")))
