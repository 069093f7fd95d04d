import os

from hypothesis import HealthCheck, settings

# Tests run in parallel, one process a core, and many fork, which threads and CUDA don't survive.
os.environ["OMP_NUM_THREADS"] = "1"
if "DRAFTCACHE_TEST_GPU" not in os.environ:  # `make test-gpu` sets it, for tests/gpu alone.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["support.fixtures"]
