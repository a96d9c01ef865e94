"""The clock behind every verdict, which a test replaces."""

import time

now = time.perf_counter
