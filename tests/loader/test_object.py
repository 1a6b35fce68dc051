"""A loader as an ordinary Python object, though it watches who asks for its class."""

import copy
import pickle
from unittest import mock

import feedline as fl


class Tagged(fl.Loader):
    tag = "mine"


def test_a_loaders_class_can_be_assigned():
    loader = fl.Loader(range(4), 2, workers=0)
    loader.__class__ = Tagged
    assert (type(loader), loader.__class__, loader.tag, len(loader)) == (Tagged, Tagged, "mine", 2)


def test_copies_and_mocks_of_a_subclass_keep_its_class():
    loader = Tagged(range(4), 2, workers=0)
    copies = [copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    mocks = [mock.Mock(spec=loader), mock.create_autospec(Tagged, instance=True)]
    assert [made.__class__ for made in copies + mocks] == [Tagged] * 5
