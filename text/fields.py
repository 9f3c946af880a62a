"""The names in a row that carry a meaning, in our layout and those of OpenAI, Anthropic, ShareGPT, Alpaca, TRL, verl,
LLaMA-Factory and ms-swift. Each is either honoured or refused by name. Any other field passes through.
"""

# These are honoured. Within a line, the first that has a value counts.
CHATS = ("messages", "conversations", "conversation", "prompt")
PROMPTS = ("prompt", "instruction", "question", "problem", "query")
SYSTEMS = ("system", "system_prompt")
REPLIES = ("response", "completion", "output")
THOUGHTS = ("thought", "reasoning_content", "reasoning", "thinking")
FINISHES = ("finish", "finish_reason", "stop_reason", "done_reason", "finishreason", "truncated")
WEIGHTS = ("weight", "train", "training", "loss", "loss_mask", "loss_scale")  # of a turn
ALIASES = ("aliases", "answer_aliases", "answers")  # further right answers, beside `answer`

# These are part of the question. They are refused unless their text is in the prompt already.
MATERIAL = ("input", "context", "contexts", "passage", "options", "choices", "instructions", "history", *PROMPTS[1:])
# In a prompt these go to the model's template. They are refused in a row to learn from, and in a reply.
TEMPLATED = {"tools", "tool_calls", "chat_template_kwargs"}
# These are always refused.
UNSUPPORTED = {"functions", "function_call", "tool_choice", "documents", "response_format", "refusal"}
UNSUPPORTED |= {"image", "images", "video", "videos", "audio", "audios"}
UNSUPPORTED |= {"chat_template", "continue_final_message"}
UNSUPPORTED |= {"enable_thinking", "reasoning_effort", "thinking_token_budget"}
NO_EFFECT = {"tool_choice": "auto", "response_format": {"type": "text"}}  # which many clients send unasked
# A table holds these as text.
LISTS = {"messages", "conversations", "history", "tools", "tests", "instruction_id_list", "kwargs", "reward_model"}
LISTS |= {*ALIASES, "chat_template_kwargs", "invented_prompts", "trials", "traffic"}
NUMBERS = ("alpha", "tolerance", "tokens", "opening_tokens", "thought_tokens", "think_logit", "reward", "dpo_round")
IN_CELLS = {*LISTS, *NUMBERS}

# A row goes to layouts/ if it has one of the first, or an object in a field that is not one of the second.
FOREIGN = {"conversations", "conversation", "system_prompt", "custom_id", "think"}
FOREIGN |= {"kto_tag", "label", "value", *WEIGHTS}
NESTED = {"messages", *TEMPLATED, "answer", "tests", "kwargs", "trials", "traffic"}

KNOWN = {*CHATS, *SYSTEMS, *REPLIES, *THOUGHTS, *FINISHES, *MATERIAL, *TEMPLATED, *UNSUPPORTED, *LISTS, *NUMBERS}
KNOWN |= {"id", "answer", "domain", "category", "baseline", "role", "content"}
