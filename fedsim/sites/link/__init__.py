"""The way between a hub and its sites: HTTPS, which the sites dial.

A site posts each reply, and the hub's response is its next request. So an exchange takes one round trip.
"""
