import pytest


@pytest.fixture(scope="session")
def checker(smollm, tmp_path_factory):
    import stand_ins

    return stand_ins.checker(smollm, tmp_path_factory.mktemp("checker"))


@pytest.fixture(scope="session")
def with_exit(checker, tmp_path_factory):
    """What `switch.py --early-exit` makes of that stand-in, from all but ten prompts of each kind."""
    import switch
    from helpers import command, write_rows
    from stand_ins import FLAGS, SUMS

    folder = tmp_path_factory.mktemp("exit")
    rows = [{"prompt": text, "answer": "0" if text in SUMS else "red"} for text in SUMS[10:] + FLAGS[10:]]
    data = write_rows(folder / "prompts.jsonl", rows)
    command(switch, model=checker, data=data, reward="exact", early_exit=True, max_new_tokens=80, out=folder / "out")
    return folder / "out"
