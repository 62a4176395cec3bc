"""Reading, publishing and comparing the files under results/<recipe>/."""
