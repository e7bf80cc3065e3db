# The default. Every other setting keeps the default that `tcpl train --help` shows.
head: prototype
alignment: none
pseudo_labels: on
