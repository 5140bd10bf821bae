"""Speed, memory and reliability, measured as ratios beside a peer."""
