"""Figure functions: ``draw_<kind>(posterior, canvas, *, <options>)``.

To add a figure, write such a function and register it in `slimbayes.plotting.kinds.KINDS`, which
serves both ``plot`` and the report. Validate the options first, then request axes from the canvas
and draw with Matplotlib. Pass users' labels through `truncate_name`, and draw them with the
functions of `slimbayes.plotting.style` or with its `LITERAL_TEXT` properties.
"""
