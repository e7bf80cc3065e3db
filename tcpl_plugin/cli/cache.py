"""`tcpl cache`."""

from argparse import ArgumentParser, Namespace

from tcpl_plugin.data.cache import cache_files, clear_cache, size_in_words
from tcpl_plugin.utils.files import cache_folder


def add_cache_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove our files from it, and leave any others")
    parser.epilog = "TCPL_CACHE chooses the folder."


def run_cache(arguments: Namespace) -> None:
    if arguments.clear:
        print(f"Removed {size_in_words(clear_cache())} from {cache_folder()}")
    else:
        print(f"{size_in_words(sum(file.stat().st_size for file in cache_files()))} in {cache_folder()}")
