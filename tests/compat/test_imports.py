import subprocess
import sys


def test_every_name_imports_without_a_framework():
    program = """
import sys
from feedline.compat import *
from feedline.compat import EnlargedSampler, ReaderHfids, ShardedDataLoader, DistributedDataLoader, QueueWrapper
print(sorted({"torch", "paddle", "jax", "timm", "datasets", "decord", "mxnet", "av"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"
