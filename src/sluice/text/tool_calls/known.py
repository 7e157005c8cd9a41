"""Every call syntax that Sluice knows. A template has the first one whose sign it prints."""

from sluice.text.tool_calls import atem, gemma, harmony, pythonic, syntaxes

SYNTAXES = (*syntaxes.DESCRIBED, gemma.GEMMA4, harmony.HARMONY, atem.ATEM, pythonic.LFM2)
