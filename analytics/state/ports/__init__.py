"""Each port's latest samples and its normal, and who pauses whom."""
