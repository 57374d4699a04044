"""From a request to a video, the same way for every model and every interface."""
