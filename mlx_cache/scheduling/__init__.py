"""Running many requests on one model. It owns the model's thread, and knows no HTTP or chats."""
