"""ReWiND's samples."""
