"""Waiting for futures and messages, from threads and from asyncio."""
