"""The options of `shardtune doctor`."""

from typing import ClassVar

from shardtune.options.fields import Language, Options, Place, option

DEFAULT_FOLDER = "out/doctor"


class DoctorOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Doctor", "zh": "集群检查"}

    output_dir: Place = option(
        DEFAULT_FOLDER,
        "The folder to test, which also gets doctor.json. Choose one on the file system that your runs will write to.",
        "要检查的文件夹，doctor.json 也写在这里。请选择与训练输出位于同一文件系统的位置。",
        min_length=1,
    )
    ddp_timeout: int = option(
        120,
        "End the doctor if a rank gives no sign of life for so many seconds.",
        "某个进程超过该秒数没有响应即终止。",
        ge=1,
    )
