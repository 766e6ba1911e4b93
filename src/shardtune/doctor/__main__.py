"""The entry point of `shardtune doctor`."""

import sys

from shardtune.options.command_line import run_script
from shardtune.options.doctor import DEFAULT_FOLDER, DoctorOptions
from shardtune.startup import importing_torch


def doctor(options: DoctorOptions) -> None:
    """Check the ranks that this is launched on: versions, devices, bandwidth, the shared folder, and training."""
    with importing_torch():  # which --help should not wait for
        from shardtune.doctor.examination import examine

    examine(options)


if __name__ == "__main__":
    sys.argv[1:] = sys.argv[1:] or [f"--output_dir={DEFAULT_FOLDER}"]  # no arguments would ask for the help
    run_script(doctor, DoctorOptions)
