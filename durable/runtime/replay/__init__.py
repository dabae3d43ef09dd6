"""Running one handler: `Context`, and what each of its calls stores and replays."""
