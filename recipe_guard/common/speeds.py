"""The ids of the copies that --perturb-speed makes."""

PERTURBED_SPEEDS = (0.9, 1.1)


def speed_suffix(speed: float) -> str:
    return "" if speed == 1 else f"_sp{speed}"


def unperturbed(cut_id: str) -> str:
    """The id of the cut that a copy at another speed was made from."""
    return min((cut_id.removesuffix(speed_suffix(speed)) for speed in PERTURBED_SPEEDS), key=len)
