"""From runs, weights and folders of results to the figures of a paper."""
