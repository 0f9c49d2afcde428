site_name: sparsefold
site_description: Recover signals and images from too few measurements

# There is no `nav`, so every page under docs/ is listed under its title.
theme:
  name: readthedocs
  highlightjs: false # it would load from another host

use_directory_urls: false # so that site/index.html also works without a server

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
