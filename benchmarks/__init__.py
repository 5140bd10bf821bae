"""Speed, memory and reliability, measured as ratios beside a peer (docs/performance.md)."""
