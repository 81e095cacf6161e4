"""The command, for tests that need a process: a short set-up, and a checkpoint at every chance."""

from cfa_ext import cli, recipes, train

from support import QUICK

if __name__ == "__main__":
    vars(recipes).update(QUICK)
    train.CHECKPOINT_SECONDS, train.SLICE_SECONDS = 0, 1e-3
    cli.main()
