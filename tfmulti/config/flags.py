"""The settings as absl flags."""

import contextlib
import dataclasses
import sys
from types import TracebackType

from absl import flags

from tfmulti.config.options import OPTIONS, Option
from tfmulti.errors import RequestError


@dataclasses.dataclass
class _Definitions:
    """Where `define_flags` has put the flags. Like absl's own flags, this lasts for the process."""

    registries: tuple[flags.FlagValues, ...] = ()  # the latest first


_definitions = _Definitions()


class _Parser(flags.ArgumentParser):
    """Gives a script numbers and booleans as such. `resolve` refuses what is wrong."""

    def __init__(self, option: Option) -> None:
        self._read = option.read

    def parse(self, argument: object) -> object:
        with contextlib.suppress(ValueError):
            if isinstance(value := self._read(argument), int | float):
                return value
        return argument


class _Flag(flags.Flag):
    """Marks a flag as ours, so that a script's own flag of the same name is never read."""

    def _serialize(self, value: object) -> str:
        # absl writes a boolean flag as on or off, which would lose `--wait=60` and `--xla=auto`.
        return "" if value is None else f"--{self.name}={value}"


def define_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Define the settings of `scope`, and Model Garden's names for them, as absl flags.

    A flag that the script defines, before or after this call, stays the script's: it is neither
    replaced nor read. Calling this again does no harm.

    Args:
        flag_values: The registry to define them in. Default: absl's own `flags.FLAGS`.

    Example:
        >>> import tfmulti
        >>> from absl import flags
        >>> tfmulti.define_flags()  # before app.run(main)
        >>> "num_gpus" in flags.FLAGS
        True
    """
    for option in OPTIONS:
        if option.help and option.name not in flag_values:
            flag = _Flag(
                _Parser(option),
                flags.ArgumentSerializer(),
                option.name,
                None,
                option.help,
                boolean=option.switch,
                allow_override=True,
            )
            flags.DEFINE_flag(flag, flag_values, module_name="tfmulti")
            # Key flags of the main module are the ones that a plain --help lists.
            flag_values.register_key_flag_for_module(sys.argv[0], flag)
    is_usual = flag_values is flags.FLAGS
    _definitions.registries = (flag_values,) if is_usual else (flag_values, flags.FLAGS)
    _drop_tracebacks()


def given() -> dict[str, object]:
    """The values of our flags that have one."""
    if flags.FLAGS.is_parsed():  # an absl script, even if it never defined our flags
        _drop_tracebacks()
    return {
        name: registry[name].value
        for registry in reversed(_definitions.registries)
        for name in registry
        if isinstance(registry[name], _Flag) and registry[name].value is not None
    }


class _ExceptHook:
    """Ends a script with the message alone when its request cannot be met."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, RequestError):
            print(f"tfmulti: {error}", file=sys.stderr)
        else:
            self._previous(kind, error, traceback)


def _drop_tracebacks() -> None:
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()
