"""Whether a saved state is one that a loader can go on from."""

from collections.abc import Mapping
from typing import Any

from nbkit.core.errors import DataError, some


def check_state(state: Any, loader: str, *, newest: int = 1) -> None:
    """Refuse what is not a state of this kind of loader, in a format from 1 to `newest`."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise DataError("This is not a loader state. Pass what state_dict() returned.")
    if state.get("loader") != loader:
        raise DataError(f"This is the state of a {state.get('loader')} loader, not of a {loader} loader.")
    if state["format"] not in range(1, newest + 1):
        raise DataError(f"This state has format {state['format']!r}, not {newest}. Upgrade nbkit.")
    counts = [state.get("epoch"), state.get("position")]
    whole = all(type(count) is int and 0 <= count < 2**62 for count in counts)
    if not whole or not isinstance(state.get("fingerprint"), Mapping):
        raise DataError("This state's epoch, position or fingerprint is damaged. Use an earlier one.")


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """The names under which two fingerprints differ, each with the change in words."""
    return {
        name: f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**now, **then}
        if then.get(name) != now.get(name)
    }


def check_fingerprint(saved: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> None:
    changes = list(differences(saved, fingerprint).values())
    if changes:
        raise DataError(
            f"This state was saved with other data or settings: {some(changes)}. "
            "Make the loader as it was made then, or start without the state."
        )
