import os
import subprocess
import sys

FORKING = """
import os, sys
from tfmulti import lifetimes

folder = lifetimes.scratch_folder()
if not os.fork():
    sys.exit()
os.wait()
print(folder.exists(), folder)
"""


def test_a_scratch_folder_outlives_a_fork_and_goes_with_its_process():
    survived, folder = subprocess.check_output([sys.executable, "-c", FORKING], text=True).split()
    assert survived == "True"
    assert not os.path.exists(folder)
