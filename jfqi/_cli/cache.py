"""Keeps a command's compiled programs for its next run."""

import contextlib
import os
import platform
import shutil
import warnings

import jax
import platformdirs

MAX_BYTES = 2**29


def keep_compilations() -> None:
    """Points JAX's persistent cache at the user's cache folder, unless the user has set it up or turned it off."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    # Machine code suits one kind of processor, and a home folder may be shared between machines.
    folder = platformdirs.user_cache_path("jfqi") / "compiled" / platform.node()
    # A cache that cannot be used costs only time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if sum(entry.stat().st_size for entry in os.scandir(folder)) > MAX_BYTES:
            shutil.rmtree(folder)
            folder.mkdir(0o700)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
