"""The fluid model: queues, flow control and congestion control, and the strides that skip what is steady."""
