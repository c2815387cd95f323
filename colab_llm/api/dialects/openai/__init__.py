"""OpenAI's dialect: models, chat completions and text completions."""
