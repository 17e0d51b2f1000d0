"""Take push webhooks from Git servers, and have the sources that they name polled at once."""
