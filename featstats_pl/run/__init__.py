"""Running the pass: launching, dealing out, summing, reducing and saving progress."""
