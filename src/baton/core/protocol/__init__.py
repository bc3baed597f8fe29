"""What both machines share: their messages, events, limits, deadlines and links."""
