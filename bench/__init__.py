"""Time flotil against kubectl on a real control plane. docs/performance.md gives the method."""
