-- Defines confined(pattern), which reports whether pattern matches only keys in the slot of the key home.
$SLOT_FUNCTION

local function confined(pattern)
  local plain = type(pattern) == 'string' and string.match(pattern, '^[^*?[\\]*')
  return home and plain and string.find(plain, '^[^{]*{[^}]+}') and slot(plain) == slot(home)
end
