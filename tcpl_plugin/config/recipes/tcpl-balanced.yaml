# The default of release 0.1: TCPL's committee with Tsallis entropy, and ten prototypes a class from either domain.
# It assumes that the target has every class in about equal numbers.
format: 1
head: prototype
alignment: none
pseudo_labels: on
