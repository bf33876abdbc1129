"""Reads an SBML file, and refuses the parts of SBML that the equations have no form for."""

from functools import cached_property
from pathlib import Path
from typing import Any

import libsbml

from node_cli.importer.source import Source

Element = Any  # A libsbml.SBase. That library has no types.
# These draw or group a model, and change none of its mathematics. libsbml lists the last as a package too.
_HARMLESS_PACKAGES = ("layout", "render", "groups", "l3v2extendedmath")
_PACKAGE_FIXES = {"comp": "Flatten the model first, as libsbml's 'flatten comp' converter does."}


class SbmlFile:
    def __init__(self, path: Path) -> None:
        self.source = Source("The model", str(path))
        if not path.is_file():
            raise self.source.invalid("is not a file", "Check the path.")
        self.document = libsbml.readSBMLFromFile(str(path))  # It owns the model's memory.
        self.model = self.document.getModel()
        self._refuse_packages()
        self._refuse_errors()
        self._refuse_elements()
        self.notes = ["The model's constraints are not checked."] if self.model.getNumConstraints() else []

    def at(self, element: Element, what: str) -> Source:
        return Source(what, self.source.file, element.getLine())

    def named(self, element: Element) -> Source:
        kind = element.getElementName().replace("speciesReference", "stoichiometry")
        return self.at(element, f"The {kind} '{element.getId()}'" if element.getId() else f"This {kind}")

    @property
    def ids(self) -> list[str]:
        return [*self.elements, *(event.getId() for event in self.model.getListOfEvents())]

    @cached_property
    def elements(self) -> dict[str, Element]:
        """All that a formula may name, by id."""
        model, found = self.model, dict[str, Element]()
        reactions = list(model.getListOfReactions())
        references = [s for r in reactions for s in (*r.getListOfReactants(), *r.getListOfProducts())]
        quantities = [*model.getListOfCompartments(), *model.getListOfSpecies(), *model.getListOfParameters()]
        for element in (*quantities, *reactions, *(each for each in references if each.isSetId())):
            if element.getId() in found or not libsbml.SyntaxChecker.isValidSBMLSId(element.getId()):
                raise self.named(element).invalid("has an id that is not valid, or is used twice")
            found[element.getId()] = element
        return found

    def _refuse_packages(self) -> None:
        document = self.document
        known = [document.getPlugin(i).getPackageName() for i in range(document.getNumPlugins())]
        unknown = [document.getUnknownPackageURI(i) for i in range(document.getNumUnknownPackages())]
        for package in (each for each in known if each not in _HARMLESS_PACKAGES):
            if document.getPackageRequired(package) or self._uses(package):
                fix = _PACKAGE_FIXES.get(package, "Export the model in SBML's core alone.")
                raise self.source.unsupported(f"the SBML package '{package}'", fix)
        for address in filter(document.getPackageRequired, unknown):
            raise self.source.unsupported(f"the SBML package {address}", "Export it in SBML's core alone.")

    def _uses(self, package: str) -> bool:
        """Some tools declare a package that they put nothing in."""
        return any(each.getPackageName() == package for each in self.document.getListOfAllElements())

    def _refuse_errors(self) -> None:
        for error in map(self.document.getError, range(self.document.getNumErrors())):
            if error.isError() or error.isFatal():
                detail = error.getMessage().strip().splitlines()[-1].strip().rstrip(".")
                problem = f"is not valid SBML: {error.getShortMessage().rstrip('.')} ({detail[:300]})"
                raise Source("The model", self.source.file, error.getLine()).invalid(problem)
        if self.model is None:
            raise Source("The file", self.source.file).invalid("holds no SBML model", "Check the path.")

    def _refuse_elements(self) -> None:
        for rule in (each for each in self.model.getListOfRules() if each.isAlgebraic() and each.isSetMath()):
            fix = "Solve it for one variable, and write that as an assignment rule."
            raise self.at(rule, "The model").unsupported("an algebraic rule", fix)
        for reaction in self.model.getListOfReactions():
            if reaction.isSetFast() and reaction.getFast():
                fix = "Give it large rate constants, or write its equilibrium as assignment rules."
                raise self.named(reaction).unsupported("fast=true", fix)
            if not (reaction.isSetKineticLaw() and reaction.getKineticLaw().isSetMath()):
                raise self.named(reaction).invalid("has no kinetic law", "Give it a rate.")
        for event in self.model.getListOfEvents():
            delay = event.getDelay().getMath() if event.isSetDelay() else None
            if delay is not None and not (delay.isNumber() and delay.getValue() == 0):
                fix = "Let it store the time in a parameter, and trigger a second event from that."
                raise self.named(event).unsupported("a delay", fix)
            if event.isSetPriority() and event.getPriority().isSetMath():
                fix = "Remove it if no two events fire at once; otherwise join those into one event."
                raise self.named(event).unsupported("a priority", fix)
