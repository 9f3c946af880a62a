"""What train.sh runs: check a preset before any long work, and then follow one of the recipes beside this file."""

from recipes import compare, train
from recipes.setup import Config, Setup
from runtime import flags


def main(config: Config) -> None:
    setup = Setup(config)
    setup.check_preset()
    setup.announce_requests()
    if not config.plan:
        setup.check_machine()
    (compare if config.compare else train).recipe(setup)


if __name__ == "__main__":
    flags.run(main, Config)
