"""An option that takes one value must not drop another in silence."""

import sys
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from moeverify.errors import UsageError

# These say what is checked, so a dropped value would be a pass on something that never ran.
_SUBJECTS = {"--kernel", "--suite", "--shapes", "--regressions", "--arch", "--shard", "--only"}


class RepeatAwareCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The arguments are first parsed as if every option could be repeated, which shows what would be lost."""
        collecting = copy(self)
        collecting.params = list(map(copy, self.params))
        single = [
            one for one in collecting.params if isinstance(one, TyperOption) and not (one.multiple or one.is_flag)
        ]
        for option in single:
            option.multiple = True
        values = collecting.make_parser(ctx).parse_args(list(args))[0]
        for flag in (option.opts[-1] for option in single if len(set(values.get(option.name) or ())) > 1):
            if flag in _SUBJECTS:
                raise UsageError(f"{ctx.info_name} takes one {flag}, but was given several. Run it once for each")
            print(f"moeverify: {flag} is given more than once, and the last counts", file=sys.stderr)
        return super().parse_args(ctx, args)
