site_name: durable
site_description: Durable execution for Python on nothing but PostgreSQL

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

hooks: [scripts/docs_hooks.py]
watch: [durable, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"]+'  # so that "patched" finds ctx.patched(...)
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters:  # these are for durable itself
              - "!^_"
              - "!^(backoff|delay_after|store_payload|invoke_as|require_commits|resolve|twin)$"
              - "!^(argument_names|arguments_codec|missing|signature)$"
              - "!^(cells|database|for_worker|home|keys|schemas|use_keys)$"
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - from-celery.md
  - Write workflows:
      - workflows.md
      - arguments.md
      - values.md
      - transactions.md
      - children.md
      - events.md
      - parallel.md
      - async.md
      - entities.md
      - streams.md
      - cancellation.md
      - flow-control.md
      - limits.md
      - leases.md
      - testing.md
  - Add it to your app:
      - flask.md
      - django.md
      - pydantic-ai.md
      - services.md
      - migrations.md
  - Run it:
      - deployment.md
      - cells.md
      - scaling.md
      - changing-workflows.md
      - operating.md
      - personal-data.md
      - command-line.md
      - dashboard.md
      - telemetry.md
  - Look up:
      - api.md
      - glossary.md
      - guarantees.md
      - performance.md
      - changelog.md
  - Contribute:
      - architecture.md
      - contributing.md
