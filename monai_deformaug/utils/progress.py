"""The package's progress bar."""

from tqdm.auto import tqdm


class ProgressBar(tqdm):
    """Without tqdm's monitor thread, which would outlive the bar and be running when the loader forks."""

    monitor_interval = 0
