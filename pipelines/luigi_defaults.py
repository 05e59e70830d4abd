"""The settings of luigi.cfg, for runs outside the checkout, where Luigi does not find that file."""

import re
import sys

from luigi.configuration import get_config

DEFAULTS = {
    "core": {"log_level": "WARNING", "no_lock": "true"},
    "worker": {"keep_alive": "true", "wait_interval": "0.5", "wait_jitter": "0.1"},
    "scheduler": {"retry_delay": "1"},
    "retcode": {"task_failed": "1", "missing_data": "1", "scheduling_error": "1", "unhandled_exception": "4"},
}
_SCHEDULER_OPTIONS = [
    spelling
    for part in ("url", "host", "port")
    for spelling in (f"scheduler_{part}", f"scheduler-{part}", f"default-scheduler-{part}")
]


def apply() -> None:
    """Fills in what the user's own configuration leaves open."""
    config = get_config()
    defaults = {section: dict(options) for section, options in DEFAULTS.items()}
    on_command_line = any(re.match(r"--scheduler-(url|host|port)", argument) for argument in sys.argv)
    if not on_command_line and not any(config.has_option("core", option) for option in _SCHEDULER_OPTIONS):
        # Neither suits luigid: the first hides its address, and the second counts other workers' tasks as not run.
        defaults["core"]["local_scheduler"] = "true"
        defaults["retcode"]["not_run"] = "1"
    for section, options in defaults.items():
        for option, value in options.items():
            if not config.has_option(section, option):
                config.set(section, option, value)
