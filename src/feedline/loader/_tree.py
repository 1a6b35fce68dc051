from feedline.dataset._tree import map_leaves

__all__ = ["map_leaves"]
