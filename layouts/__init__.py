"""Other programs' files, turned into our own rows: a `prompt`, or OpenAI's `messages`."""

from layouts.arrays import json_values as json_values
from layouts.chats import learned_part, with_our_chat
from layouts.gateways import refuse_settings
from layouts.replies import reply_text as reply_text
from layouts.tables import csv_rows as csv_rows
from layouts.wrappers import with_our_keys
from text.rows import Row


def converted(row: Row, to_learn: bool) -> Row:
    """With `to_learn`, its chat ends at the last reply that the row does not exclude from training."""
    row = with_our_keys(row)
    refuse_settings(row)
    return learned_part(row) if to_learn else with_our_chat(row)
