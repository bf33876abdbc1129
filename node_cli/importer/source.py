"""A place in an imported file, and the errors that point to it."""

from dataclasses import dataclass

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError


@dataclass(frozen=True)
class Source:
    what: str  # The subject of a message, such as "The reaction 'v1'".
    file: str
    line: int | None = None

    def invalid(self, problem: str, fix: str = "Correct it there.") -> DiagnosticError:
        """`problem` continues the sentence that `what` begins."""
        return self._error(Code.BAD_DATA, f"{self.what} {problem}.", fix)

    def unsupported(self, feature: str, fix: str) -> DiagnosticError:
        return self._error(
            Code.UNSUPPORTED_IMPORT, f"{self.what} has {feature}, which cannot be imported.", fix
        )

    def _error(self, code: Code, message: str, fix: str) -> DiagnosticError:
        return DiagnosticError(Diagnostic(code, message, fix, file=self.file, line=self.line or None))
